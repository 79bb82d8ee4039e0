"""The products in Gluon, for sm90."""

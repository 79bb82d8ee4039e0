"""Translations from other libraries' attention interfaces to warpwave's."""

"""The parts of a model around attention, one op each."""

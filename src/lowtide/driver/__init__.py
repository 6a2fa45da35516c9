"""Only the names that pickles from earlier releases refer to."""

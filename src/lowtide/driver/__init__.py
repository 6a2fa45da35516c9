"""Re-exports the names that pickles from earlier releases refer to, so that they still load."""

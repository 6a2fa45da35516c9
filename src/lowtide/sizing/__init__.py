"""`lowtide plan`: whether a model will fit, told without its weights."""

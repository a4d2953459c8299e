"""`fit_motion`'s files, in and out."""

"""Beyond the paper: our paired GAN, the basis model, and the modes that they share."""

"""Sections 2 and 3 of Hu et al. 2017: one conditional GAN, and the ensemble."""

"""Beyond the paper: a U-Net predicts a patient's mean field and a few modes from the MR."""

"""The MR and the ultrasound of one patient: the table that lists them, and its importer."""

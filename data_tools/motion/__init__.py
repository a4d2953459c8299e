"""NiftySim's files, meshes, a patient's folder, and their conversion to records."""

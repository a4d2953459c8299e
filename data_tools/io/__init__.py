"""Files, tables, label images, TFRecord shards and DICOM."""

"""From users' files to tables, markups and masks."""

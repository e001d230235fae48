"""The reports and files of a gate."""

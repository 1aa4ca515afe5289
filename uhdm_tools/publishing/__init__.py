"""The datasheet, the dataset card and the dataset exports."""

"""What is done with a trained translator: exporting, translating, scoring and drawing."""

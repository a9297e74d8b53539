"""Files: tables, images, graphs and saved models."""

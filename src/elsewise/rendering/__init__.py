"""What every display is made of: figures, grids of images and sections of HTML."""

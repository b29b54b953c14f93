"""The ops behind the layers and the losses."""

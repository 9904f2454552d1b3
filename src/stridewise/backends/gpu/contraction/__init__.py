"""Matrix products and convolutions, as one loop nest."""

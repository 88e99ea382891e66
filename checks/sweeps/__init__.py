"""Every bit pattern of an elementwise op."""

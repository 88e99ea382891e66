"""Taking a whole function apart, to find where a NaN is born or two devices part."""

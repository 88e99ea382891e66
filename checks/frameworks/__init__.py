"""One adapter and one op table for each framework. A framework is imported only when it is asked for."""

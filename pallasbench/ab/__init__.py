"""`pallasbench ab`: a git ref against the working tree, in turns on one device."""

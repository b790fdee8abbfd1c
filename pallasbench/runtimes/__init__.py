"""How functions of each framework are prepared, called, interpreted and compiled."""

"""The major compute capabilities at which a framework's needs change."""

AMPERE = 8
HOPPER = 9
BLACKWELL = 10

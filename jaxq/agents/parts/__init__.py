"""Components that several agents share. None of them is registered with `make`."""

"""`mmbatch export`: an output's rows, in the input's order, in the forms that other tools take."""

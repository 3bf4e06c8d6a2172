"""The masked, centred, stationary-velocity model, optimised for each group by Gauss-Newton steps."""

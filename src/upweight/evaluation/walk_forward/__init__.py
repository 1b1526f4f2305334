"""Origins, and the runners that predict each row from the labels known at its origin."""

"""Planning and running a sweep, on Ray or inside a Trainer."""

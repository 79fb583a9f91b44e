"""Discovery, integrity checks and download of the checkpoints of a training run."""

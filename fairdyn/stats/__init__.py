"""Statistics on arrays: resampling, intervals, change detection and selection. Nothing here reads a store."""

"""The scheduler, the actor pool and the worker. No other package imports Ray."""

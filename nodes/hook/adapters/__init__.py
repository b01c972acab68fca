"""One adapter for each kind of sampling loop. Each knows where its loop's state can be edited."""

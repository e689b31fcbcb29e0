"""An invented cluster with scripted trouble, heard through the real client and daemon."""

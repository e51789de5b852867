"""All that a run loads if it does not use the plugin."""

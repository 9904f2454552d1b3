"""What the layers above agree on: nodes, plans, and the interfaces of a back end and of an array kind."""

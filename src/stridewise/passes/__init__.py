"""From a traced graph to a plan, one pass to a module. `pipeline.py` lists them in order."""

"""From a model to something that has matched eager: tries each way in turn, the most general first."""

"""Sessions on AWS Glue. There is no agent: a cell is a statement."""

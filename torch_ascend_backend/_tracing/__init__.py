"""What Dynamo sees: every registration with torch, made before the first frame is traced."""

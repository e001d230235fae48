"""Put on PYTHONPATH by `etreplay record`, so it holds nothing but sitecustomize."""

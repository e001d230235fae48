"""What `import etreplay` offers, assembled from the stages below it."""

"""The classes and functions that `import etreplay` offers."""

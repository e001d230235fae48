"""Every use of torch's private API, so that a new torch can break only this package."""

"""The nodes that a link's address may stand for."""

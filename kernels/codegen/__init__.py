"""What every template prints with: indices, values, storage, and the text of a shader."""

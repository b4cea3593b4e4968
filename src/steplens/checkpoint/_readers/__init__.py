"""One reader for each format. Each gives an `EntryCatalog`, and reads no tensor."""

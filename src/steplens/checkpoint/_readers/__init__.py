"""One reader for each format. Each gives a `EntryCatalog`, and reads no tensor."""

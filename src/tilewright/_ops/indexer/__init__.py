"""DeepSeek's lightning indexer: the scores of all keys for each query, and the choice of the best."""

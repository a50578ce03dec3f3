pattern: null

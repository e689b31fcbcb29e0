# The nodes have the same names as in the simulator's history, so that their series continue.
- { targets: ["simulator:9473"], labels: { instance: simulated-node-1 } }
- { targets: ["simulator:9474"], labels: { instance: simulated-node-2 } }
- { targets: ["simulator:9475"], labels: { instance: simulated-node-3 } }
- { targets: ["simulator:9476"], labels: { instance: simulated-node-4 } }

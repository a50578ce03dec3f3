# Float throughout, except for the layers that `quant.rules` enable.
enabled: false

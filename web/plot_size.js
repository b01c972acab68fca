// The frontend sizes a new node for its widgets alone, and then shrinks a plot to fit that node.
import { app } from "../../scripts/app.js";

const NODE_WIDTH = 480;
const PLOT_HEIGHT = 480;
const TEXT_BOX_HEIGHT = 60;

app.registerExtension({
  name: "dcw-sampling.plot-size",
  // A node of a saved workflow gets its saved size afterwards.
  nodeCreated(node) {
    if (!node.comfyClass?.startsWith("DCW")) return;
    const { output_node, output } = node.constructor.nodeData;
    if (!output_node || !output.includes("IMAGE")) return;
    node.setSize([NODE_WIDTH, node.size[1] + PLOT_HEIGHT]);
    // A text box would take the plot's space.
    for (const { type, options } of node.widgets)
      if (type === "customtext") options.getMaxHeight = () => TEXT_BOX_HEIGHT;
  },
});

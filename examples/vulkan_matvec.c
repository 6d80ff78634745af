/* Dispatches an exported kernel through plain Vulkan, with no Python.
 *
 *   cubepy export probes/matvec.py -o aot -D rows=1000 -D k=256
 *   cc examples/vulkan_matvec.c -o vulkan_matvec -lvulkan
 *   ./vulkan_matvec aot/dsl_matvec.spv aot/dsl_matvec.json
 *
 * It exits with 1 if the result is wrong.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

enum { MATRIX, VECTOR, OUT, BINDINGS }; /* the kernel's tensors, in the order of its parameters */

static void fail(const char *what, const char *detail) {
    fprintf(stderr, "%s: %s\n", what, detail);
    exit(1);
}

#define CHECK(call) ((call) < VK_SUCCESS ? fail("Vulkan failed", #call) : (void)0)

static void *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END)) fail("cannot read", path);
    *size = (size_t)ftell(file);
    rewind(file);
    char *data = calloc(*size + 1, 1);
    if (!data || fread(data, 1, *size, file) != *size) fail("cannot read", path);
    fclose(file);
    return data;
}

/* The first number after a key. A real host would use a JSON library. */
static uint32_t number_after(const char *manifest, const char *key) {
    const char *at = strstr(manifest, key);
    if (!at || !(at = strpbrk(at + strlen(key), "0123456789"))) fail("the manifest lacks", key);
    return (uint32_t)strtoul(at, NULL, 10);
}

typedef struct {
    VkInstance instance;
    VkPhysicalDevice physical;
    VkDevice device;
    uint32_t family;
} Gpu;

static Gpu open_gpu(void) {
    Gpu gpu = {0};
    VkApplicationInfo application = {
        .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_1};
    VkInstanceCreateInfo instance = {
        .sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
    CHECK(vkCreateInstance(&instance, NULL, &gpu.instance));

    uint32_t count = 1;
    CHECK(vkEnumeratePhysicalDevices(gpu.instance, &count, &gpu.physical));
    if (!count) fail("Vulkan", "there is no device");
    VkQueueFamilyProperties families[16];
    count = 16;
    vkGetPhysicalDeviceQueueFamilyProperties(gpu.physical, &count, families);
    while (gpu.family < count && !(families[gpu.family].queueFlags & VK_QUEUE_COMPUTE_BIT))
        gpu.family++;
    if (gpu.family == count) fail("Vulkan", "the device has no compute queue");

    /* The manifest's "features" say which of these a module needs; matvec needs none. */
    VkPhysicalDeviceFeatures features;
    vkGetPhysicalDeviceFeatures(gpu.physical, &features);
    float priority = 1;
    VkDeviceQueueCreateInfo queue = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
        .queueFamilyIndex = gpu.family, .queueCount = 1, .pQueuePriorities = &priority};
    VkDeviceCreateInfo device = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
        .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue, .pEnabledFeatures = &features};
    CHECK(vkCreateDevice(gpu.physical, &device, NULL, &gpu.device));
    return gpu;
}

typedef struct {
    VkBuffer buffer;
    VkDeviceMemory memory;
    float *items; /* mapped */
} Tensor;

static Tensor new_tensor(Gpu gpu, size_t items) {
    Tensor tensor;
    VkBufferCreateInfo buffer = {
        .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
        .size = items * sizeof(float), .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT};
    CHECK(vkCreateBuffer(gpu.device, &buffer, NULL, &tensor.buffer));

    VkMemoryRequirements needs;
    VkPhysicalDeviceMemoryProperties kinds;
    vkGetBufferMemoryRequirements(gpu.device, tensor.buffer, &needs);
    vkGetPhysicalDeviceMemoryProperties(gpu.physical, &kinds);
    uint32_t mappable = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    uint32_t kind = 0; /* Vulkan promises that there is one */
    while (!(needs.memoryTypeBits >> kind & 1) || ~kinds.memoryTypes[kind].propertyFlags & mappable)
        kind++;
    VkMemoryAllocateInfo memory = {
        .sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
        .allocationSize = needs.size, .memoryTypeIndex = kind};
    CHECK(vkAllocateMemory(gpu.device, &memory, NULL, &tensor.memory));
    CHECK(vkBindBufferMemory(gpu.device, tensor.buffer, tensor.memory, 0));
    CHECK(vkMapMemory(gpu.device, tensor.memory, 0, VK_WHOLE_SIZE, 0, (void **)&tensor.items));
    return tensor;
}

/* Binds the tensors in set 0 at 0, 1 and 2, runs so many cubes, and waits. */
static void dispatch(Gpu gpu, const uint32_t *code, size_t bytes, Tensor *tensors, uint32_t cubes) {
    VkDevice device = gpu.device;
    VkDescriptorSetLayoutBinding bindings[BINDINGS];
    VkDescriptorBufferInfo buffers[BINDINGS];
    for (uint32_t n = 0; n < BINDINGS; n++) {
        bindings[n] = (VkDescriptorSetLayoutBinding){
            n, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT, NULL};
        buffers[n] = (VkDescriptorBufferInfo){tensors[n].buffer, 0, VK_WHOLE_SIZE};
    }
    VkDescriptorSetLayout set_layout;
    VkDescriptorSetLayoutCreateInfo set_layout_info = {
        .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
        .bindingCount = BINDINGS, .pBindings = bindings};
    CHECK(vkCreateDescriptorSetLayout(device, &set_layout_info, NULL, &set_layout));
    VkPipelineLayout layout;
    VkPipelineLayoutCreateInfo layout_info = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
        .setLayoutCount = 1, .pSetLayouts = &set_layout};
    CHECK(vkCreatePipelineLayout(device, &layout_info, NULL, &layout));

    VkShaderModule module;
    VkShaderModuleCreateInfo module_info = {
        .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = bytes, .pCode = code};
    CHECK(vkCreateShaderModule(device, &module_info, NULL, &module));
    VkPipeline pipeline;
    VkComputePipelineCreateInfo pipeline_info = {
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO, .layout = layout,
        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  .stage = VK_SHADER_STAGE_COMPUTE_BIT, .module = module, .pName = "main"}};
    CHECK(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &pipeline_info, NULL, &pipeline));

    VkDescriptorPool sets;
    VkDescriptorPoolSize room = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, BINDINGS};
    VkDescriptorPoolCreateInfo sets_info = {
        .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
        .maxSets = 1, .poolSizeCount = 1, .pPoolSizes = &room};
    CHECK(vkCreateDescriptorPool(device, &sets_info, NULL, &sets));
    VkDescriptorSet set;
    VkDescriptorSetAllocateInfo set_info = {
        .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
        .descriptorPool = sets, .descriptorSetCount = 1, .pSetLayouts = &set_layout};
    CHECK(vkAllocateDescriptorSets(device, &set_info, &set));
    for (uint32_t n = 0; n < BINDINGS; n++) {
        VkWriteDescriptorSet write = {
            .sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, .dstSet = set, .dstBinding = n,
            .descriptorCount = 1, .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
            .pBufferInfo = &buffers[n]};
        vkUpdateDescriptorSets(device, 1, &write, 0, NULL);
    }

    VkCommandPool pool;
    VkCommandPoolCreateInfo pool_info = {
        .sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = gpu.family};
    CHECK(vkCreateCommandPool(device, &pool_info, NULL, &pool));
    VkCommandBuffer commands;
    VkCommandBufferAllocateInfo commands_info = {
        .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
        .commandPool = pool, .commandBufferCount = 1};
    CHECK(vkAllocateCommandBuffers(device, &commands_info, &commands));
    VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    CHECK(vkBeginCommandBuffer(commands, &begin));
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, layout, 0, 1, &set, 0, NULL);
    vkCmdDispatch(commands, cubes, 1, 1);
    VkMemoryBarrier for_host = {
        .sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
        .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT, .dstAccessMask = VK_ACCESS_HOST_READ_BIT};
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_HOST_BIT,
                         0, 1, &for_host, 0, NULL, 0, NULL);
    CHECK(vkEndCommandBuffer(commands));

    VkQueue queue;
    vkGetDeviceQueue(device, gpu.family, 0, &queue);
    VkSubmitInfo submit = {
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
        .commandBufferCount = 1, .pCommandBuffers = &commands};
    CHECK(vkQueueSubmit(queue, 1, &submit, VK_NULL_HANDLE));
    CHECK(vkQueueWaitIdle(queue));

    vkDestroyCommandPool(device, pool, NULL);
    vkDestroyDescriptorPool(device, sets, NULL);
    vkDestroyPipeline(device, pipeline, NULL);
    vkDestroyShaderModule(device, module, NULL);
    vkDestroyPipelineLayout(device, layout, NULL);
    vkDestroyDescriptorSetLayout(device, set_layout, NULL);
}

int main(int argc, char **argv) {
    if (argc != 3) fail("usage", "vulkan_matvec dsl_matvec.spv dsl_matvec.json");
    size_t bytes, unused;
    uint32_t *code = read_file(argv[1], &bytes);
    char *manifest = read_file(argv[2], &unused);
    if (number_after(manifest, "\"format_version\":") != 1) fail(argv[2], "unknown version");
    if (!strstr(manifest, "\"as written\"") || strstr(manifest, "\"binding\": 3"))
        fail(argv[2], "this host takes the unchecked module as written");
    uint32_t rows = number_after(manifest, "\"rows\":"), k = number_after(manifest, "\"k\":");
    uint32_t dim = number_after(manifest, "\"cube_dim\":");

    Gpu gpu = open_gpu();
    Tensor tensors[BINDINGS] = {
        new_tensor(gpu, (size_t)rows * k), new_tensor(gpu, k), new_tensor(gpu, rows)};
    float *w = tensors[MATRIX].items, *x = tensors[VECTOR].items, *out = tensors[OUT].items;
    /* Small whole numbers, so that every sum is exact. */
    for (size_t n = 0; n < (size_t)rows * k; n++) w[n] = (float)(n % 13) - 6;
    for (uint32_t n = 0; n < k; n++) x[n] = (float)(n % 5) + 1;
    for (uint32_t row = 0; row < rows; row++) out[row] = 0.5f;

    dispatch(gpu, code, bytes, tensors, (rows + dim - 1) / dim);

    uint32_t wrong = 0;
    for (uint32_t row = 0; row < rows; row++) {
        float sum = 0;
        for (uint32_t n = 0; n < k; n++) sum += w[(size_t)row * k + n] * x[n];
        wrong += out[row] != sum;
    }
    VkPhysicalDeviceProperties properties;
    vkGetPhysicalDeviceProperties(gpu.physical, &properties);
    printf("matvec %ux%u on %s: %u rows wrong\n", rows, k, properties.deviceName, wrong);

    for (int n = 0; n < BINDINGS; n++) {
        vkDestroyBuffer(gpu.device, tensors[n].buffer, NULL);
        vkFreeMemory(gpu.device, tensors[n].memory, NULL);
    }
    vkDestroyDevice(gpu.device, NULL);
    vkDestroyInstance(gpu.instance, NULL);
    free(code);
    free(manifest);
    return wrong != 0;
}

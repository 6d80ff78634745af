"""Vulkan's constants, structures and commands, as far as the client uses them.

scripts/write_vulkan_api.py writes this file from Khronos's registry, version 1.4.341, which is
copyright The Khronos Group Inc., under the MIT licence. `loader` reads the tables.
"""

VK_ACCESS_HOST_READ_BIT = 8192
VK_ACCESS_SHADER_READ_BIT = 32
VK_ACCESS_SHADER_WRITE_BIT = 64
VK_ACCESS_TRANSFER_READ_BIT = 2048
VK_ACCESS_TRANSFER_WRITE_BIT = 4096
VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT = 131072
VK_BUFFER_USAGE_STORAGE_BUFFER_BIT = 32
VK_BUFFER_USAGE_TRANSFER_DST_BIT = 2
VK_BUFFER_USAGE_TRANSFER_SRC_BIT = 1
VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT = 1
VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT = 2
VK_COMPONENT_TYPE_BFLOAT16_KHR = 1000141000
VK_COMPONENT_TYPE_FLOAT16_KHR = 0
VK_COMPONENT_TYPE_FLOAT32_KHR = 1
VK_COMPONENT_TYPE_SINT32_KHR = 5
VK_COMPONENT_TYPE_SINT8_KHR = 3
VK_COMPONENT_TYPE_UINT32_KHR = 9
VK_COMPONENT_TYPE_UINT8_KHR = 7
VK_DESCRIPTOR_TYPE_STORAGE_BUFFER = 7
VK_DRIVER_ID_GOOGLE_SWIFTSHADER = 10
VK_DRIVER_ID_MESA_LLVMPIPE = 13
VK_DRIVER_ID_NVIDIA_PROPRIETARY = 4
VK_ERROR_INCOMPATIBLE_DRIVER = -9
VK_ERROR_OUT_OF_DEVICE_MEMORY = -2
VK_ERROR_OUT_OF_HOST_MEMORY = -1
VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT = 2
VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT = 1
VK_MEMORY_PROPERTY_HOST_CACHED_BIT = 8
VK_MEMORY_PROPERTY_HOST_COHERENT_BIT = 4
VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT = 2
VK_PHYSICAL_DEVICE_TYPE_CPU = 4
VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU = 2
VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU = 1
VK_PHYSICAL_DEVICE_TYPE_OTHER = 0
VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU = 3
VK_PIPELINE_BIND_POINT_COMPUTE = 1
VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT = 2
VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT = 8192
VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT = 2048
VK_PIPELINE_STAGE_HOST_BIT = 16384
VK_PIPELINE_STAGE_TRANSFER_BIT = 4096
VK_QUERY_RESULT_64_BIT = 1
VK_QUERY_RESULT_WAIT_BIT = 2
VK_QUERY_TYPE_TIMESTAMP = 2
VK_QUEUE_COMPUTE_BIT = 2
VK_QUEUE_GRAPHICS_BIT = 1
VK_SCOPE_SUBGROUP_KHR = 3
VK_SEMAPHORE_TYPE_TIMELINE = 1
VK_SHADER_STAGE_COMPUTE_BIT = 32
VK_SUBGROUP_FEATURE_ARITHMETIC_BIT = 4
VK_SUBGROUP_FEATURE_BALLOT_BIT = 8
VK_SUBGROUP_FEATURE_BASIC_BIT = 1
VK_SUBGROUP_FEATURE_SHUFFLE_BIT = 16
VK_SUBGROUP_FEATURE_VOTE_BIT = 2

ERRORS = {
    -1: "VK_ERROR_OUT_OF_HOST_MEMORY",
    -2: "VK_ERROR_OUT_OF_DEVICE_MEMORY",
    -3: "VK_ERROR_INITIALIZATION_FAILED",
    -4: "VK_ERROR_DEVICE_LOST",
    -5: "VK_ERROR_MEMORY_MAP_FAILED",
    -6: "VK_ERROR_LAYER_NOT_PRESENT",
    -7: "VK_ERROR_EXTENSION_NOT_PRESENT",
    -8: "VK_ERROR_FEATURE_NOT_PRESENT",
    -9: "VK_ERROR_INCOMPATIBLE_DRIVER",
    -10: "VK_ERROR_TOO_MANY_OBJECTS",
    -11: "VK_ERROR_FORMAT_NOT_SUPPORTED",
    -12: "VK_ERROR_FRAGMENTED_POOL",
    -13: "VK_ERROR_UNKNOWN",
}

# The `sType` if there is one, and each member as name:type or name:type*length.
STRUCTURES: dict[str, tuple[int | None, str]] = {
    "VkApplicationInfo": (
        0,
        "sType:i32 pNext:pointer pApplicationName:pointer applicationVersion:u32 "
        "pEngineName:pointer engineVersion:u32 apiVersion:u32",
    ),
    "VkBufferCopy": (
        None,
        "srcOffset:u64 dstOffset:u64 size:u64",
    ),
    "VkBufferCreateInfo": (
        12,
        "sType:i32 pNext:pointer flags:u32 size:u64 usage:u32 sharingMode:i32 "
        "queueFamilyIndexCount:u32 pQueueFamilyIndices:pointer",
    ),
    "VkBufferDeviceAddressInfo": (
        1000244001,
        "sType:i32 pNext:pointer buffer:u64",
    ),
    "VkCommandBufferAllocateInfo": (
        40,
        "sType:i32 pNext:pointer commandPool:u64 level:i32 commandBufferCount:u32",
    ),
    "VkCommandBufferBeginInfo": (
        42,
        "sType:i32 pNext:pointer flags:u32 pInheritanceInfo:pointer",
    ),
    "VkCommandPoolCreateInfo": (
        39,
        "sType:i32 pNext:pointer flags:u32 queueFamilyIndex:u32",
    ),
    "VkComputePipelineCreateInfo": (
        29,
        "sType:i32 pNext:pointer flags:u32 stage:VkPipelineShaderStageCreateInfo layout:u64 "
        "basePipelineHandle:u64 basePipelineIndex:i32",
    ),
    "VkCooperativeMatrixPropertiesKHR": (
        1000506001,
        "sType:i32 pNext:pointer MSize:u32 NSize:u32 KSize:u32 AType:i32 BType:i32 CType:i32 "
        "ResultType:i32 saturatingAccumulation:u32 scope:i32",
    ),
    "VkDescriptorBufferInfo": (
        None,
        "buffer:u64 offset:u64 range:u64",
    ),
    "VkDescriptorPoolCreateInfo": (
        33,
        "sType:i32 pNext:pointer flags:u32 maxSets:u32 poolSizeCount:u32 pPoolSizes:pointer",
    ),
    "VkDescriptorPoolSize": (
        None,
        "type:i32 descriptorCount:u32",
    ),
    "VkDescriptorSetAllocateInfo": (
        34,
        "sType:i32 pNext:pointer descriptorPool:u64 descriptorSetCount:u32 pSetLayouts:pointer",
    ),
    "VkDescriptorSetLayoutBinding": (
        None,
        "binding:u32 descriptorType:i32 descriptorCount:u32 stageFlags:u32 "
        "pImmutableSamplers:pointer",
    ),
    "VkDescriptorSetLayoutCreateInfo": (
        32,
        "sType:i32 pNext:pointer flags:u32 bindingCount:u32 pBindings:pointer",
    ),
    "VkDeviceCreateInfo": (
        3,
        "sType:i32 pNext:pointer flags:u32 queueCreateInfoCount:u32 pQueueCreateInfos:pointer "
        "enabledLayerCount:u32 ppEnabledLayerNames:pointer enabledExtensionCount:u32 "
        "ppEnabledExtensionNames:pointer pEnabledFeatures:pointer",
    ),
    "VkDeviceQueueCreateInfo": (
        2,
        "sType:i32 pNext:pointer flags:u32 queueFamilyIndex:u32 queueCount:u32 "
        "pQueuePriorities:pointer",
    ),
    "VkExtensionProperties": (
        None,
        "extensionName:char*256 specVersion:u32",
    ),
    "VkInstanceCreateInfo": (
        1,
        "sType:i32 pNext:pointer flags:u32 pApplicationInfo:pointer enabledLayerCount:u32 "
        "ppEnabledLayerNames:pointer enabledExtensionCount:u32 ppEnabledExtensionNames:pointer",
    ),
    "VkMemoryAllocateFlagsInfo": (
        1000060000,
        "sType:i32 pNext:pointer flags:u32 deviceMask:u32",
    ),
    "VkMemoryAllocateInfo": (
        5,
        "sType:i32 pNext:pointer allocationSize:u64 memoryTypeIndex:u32",
    ),
    "VkMemoryBarrier": (
        46,
        "sType:i32 pNext:pointer srcAccessMask:u32 dstAccessMask:u32",
    ),
    "VkMemoryRequirements": (
        None,
        "size:u64 alignment:u64 memoryTypeBits:u32",
    ),
    "VkPhysicalDeviceCooperativeMatrixFeaturesKHR": (
        1000506000,
        "sType:i32 pNext:pointer cooperativeMatrix:u32 cooperativeMatrixRobustBufferAccess:u32",
    ),
    "VkPhysicalDeviceFeatures2": (
        1000059000,
        "sType:i32 pNext:pointer features:VkPhysicalDeviceFeatures",
    ),
    "VkPhysicalDeviceMaintenance4Properties": (
        1000413001,
        "sType:i32 pNext:pointer maxBufferSize:u64",
    ),
    "VkPhysicalDeviceMemoryProperties": (
        None,
        "memoryTypeCount:u32 memoryTypes:VkMemoryType*32 memoryHeapCount:u32 "
        "memoryHeaps:VkMemoryHeap*16",
    ),
    "VkPhysicalDeviceProperties": (
        None,
        "apiVersion:u32 driverVersion:u32 vendorID:u32 deviceID:u32 deviceType:i32 "
        "deviceName:char*256 pipelineCacheUUID:u8*16 limits:VkPhysicalDeviceLimits "
        "sparseProperties:VkPhysicalDeviceSparseProperties",
    ),
    "VkPhysicalDeviceProperties2": (
        1000059001,
        "sType:i32 pNext:pointer properties:VkPhysicalDeviceProperties",
    ),
    "VkPhysicalDeviceShaderAtomicFloatFeaturesEXT": (
        1000260000,
        "sType:i32 pNext:pointer shaderBufferFloat32Atomics:u32 shaderBufferFloat32AtomicAdd:u32 "
        "shaderBufferFloat64Atomics:u32 shaderBufferFloat64AtomicAdd:u32 "
        "shaderSharedFloat32Atomics:u32 shaderSharedFloat32AtomicAdd:u32 "
        "shaderSharedFloat64Atomics:u32 shaderSharedFloat64AtomicAdd:u32 "
        "shaderImageFloat32Atomics:u32 shaderImageFloat32AtomicAdd:u32 "
        "sparseImageFloat32Atomics:u32 sparseImageFloat32AtomicAdd:u32",
    ),
    "VkPhysicalDeviceShaderBfloat16FeaturesKHR": (
        1000141000,
        "sType:i32 pNext:pointer shaderBFloat16Type:u32 shaderBFloat16DotProduct:u32 "
        "shaderBFloat16CooperativeMatrix:u32",
    ),
    "VkPhysicalDeviceShaderIntegerDotProductFeatures": (
        1000280000,
        "sType:i32 pNext:pointer shaderIntegerDotProduct:u32",
    ),
    "VkPhysicalDeviceShaderSMBuiltinsPropertiesNV": (
        1000154001,
        "sType:i32 pNext:pointer shaderSMCount:u32 shaderWarpsPerSM:u32",
    ),
    "VkPhysicalDeviceSubgroupSizeControlFeatures": (
        1000225002,
        "sType:i32 pNext:pointer subgroupSizeControl:u32 computeFullSubgroups:u32",
    ),
    "VkPhysicalDeviceSubgroupSizeControlProperties": (
        1000225000,
        "sType:i32 pNext:pointer minSubgroupSize:u32 maxSubgroupSize:u32 "
        "maxComputeWorkgroupSubgroups:u32 requiredSubgroupSizeStages:u32",
    ),
    "VkPhysicalDeviceVulkan11Features": (
        49,
        "sType:i32 pNext:pointer storageBuffer16BitAccess:u32 "
        "uniformAndStorageBuffer16BitAccess:u32 storagePushConstant16:u32 "
        "storageInputOutput16:u32 multiview:u32 multiviewGeometryShader:u32 "
        "multiviewTessellationShader:u32 variablePointersStorageBuffer:u32 variablePointers:u32 "
        "protectedMemory:u32 samplerYcbcrConversion:u32 shaderDrawParameters:u32",
    ),
    "VkPhysicalDeviceVulkan11Properties": (
        50,
        "sType:i32 pNext:pointer deviceUUID:u8*16 driverUUID:u8*16 deviceLUID:u8*8 "
        "deviceNodeMask:u32 deviceLUIDValid:u32 subgroupSize:u32 subgroupSupportedStages:u32 "
        "subgroupSupportedOperations:u32 subgroupQuadOperationsInAllStages:u32 "
        "pointClippingBehavior:i32 maxMultiviewViewCount:u32 maxMultiviewInstanceIndex:u32 "
        "protectedNoFault:u32 maxPerSetDescriptors:u32 maxMemoryAllocationSize:u64",
    ),
    "VkPhysicalDeviceVulkan12Features": (
        51,
        "sType:i32 pNext:pointer samplerMirrorClampToEdge:u32 drawIndirectCount:u32 "
        "storageBuffer8BitAccess:u32 uniformAndStorageBuffer8BitAccess:u32 "
        "storagePushConstant8:u32 shaderBufferInt64Atomics:u32 shaderSharedInt64Atomics:u32 "
        "shaderFloat16:u32 shaderInt8:u32 descriptorIndexing:u32 "
        "shaderInputAttachmentArrayDynamicIndexing:u32 "
        "shaderUniformTexelBufferArrayDynamicIndexing:u32 "
        "shaderStorageTexelBufferArrayDynamicIndexing:u32 "
        "shaderUniformBufferArrayNonUniformIndexing:u32 "
        "shaderSampledImageArrayNonUniformIndexing:u32 "
        "shaderStorageBufferArrayNonUniformIndexing:u32 "
        "shaderStorageImageArrayNonUniformIndexing:u32 "
        "shaderInputAttachmentArrayNonUniformIndexing:u32 "
        "shaderUniformTexelBufferArrayNonUniformIndexing:u32 "
        "shaderStorageTexelBufferArrayNonUniformIndexing:u32 "
        "descriptorBindingUniformBufferUpdateAfterBind:u32 "
        "descriptorBindingSampledImageUpdateAfterBind:u32 "
        "descriptorBindingStorageImageUpdateAfterBind:u32 "
        "descriptorBindingStorageBufferUpdateAfterBind:u32 "
        "descriptorBindingUniformTexelBufferUpdateAfterBind:u32 "
        "descriptorBindingStorageTexelBufferUpdateAfterBind:u32 "
        "descriptorBindingUpdateUnusedWhilePending:u32 descriptorBindingPartiallyBound:u32 "
        "descriptorBindingVariableDescriptorCount:u32 runtimeDescriptorArray:u32 "
        "samplerFilterMinmax:u32 scalarBlockLayout:u32 imagelessFramebuffer:u32 "
        "uniformBufferStandardLayout:u32 shaderSubgroupExtendedTypes:u32 "
        "separateDepthStencilLayouts:u32 hostQueryReset:u32 timelineSemaphore:u32 "
        "bufferDeviceAddress:u32 bufferDeviceAddressCaptureReplay:u32 "
        "bufferDeviceAddressMultiDevice:u32 vulkanMemoryModel:u32 "
        "vulkanMemoryModelDeviceScope:u32 vulkanMemoryModelAvailabilityVisibilityChains:u32 "
        "shaderOutputViewportIndex:u32 shaderOutputLayer:u32 subgroupBroadcastDynamicId:u32",
    ),
    "VkPhysicalDeviceVulkan12Properties": (
        52,
        "sType:i32 pNext:pointer driverID:i32 driverName:char*256 driverInfo:char*256 "
        "conformanceVersion:VkConformanceVersion denormBehaviorIndependence:i32 "
        "roundingModeIndependence:i32 shaderSignedZeroInfNanPreserveFloat16:u32 "
        "shaderSignedZeroInfNanPreserveFloat32:u32 shaderSignedZeroInfNanPreserveFloat64:u32 "
        "shaderDenormPreserveFloat16:u32 shaderDenormPreserveFloat32:u32 "
        "shaderDenormPreserveFloat64:u32 shaderDenormFlushToZeroFloat16:u32 "
        "shaderDenormFlushToZeroFloat32:u32 shaderDenormFlushToZeroFloat64:u32 "
        "shaderRoundingModeRTEFloat16:u32 shaderRoundingModeRTEFloat32:u32 "
        "shaderRoundingModeRTEFloat64:u32 shaderRoundingModeRTZFloat16:u32 "
        "shaderRoundingModeRTZFloat32:u32 shaderRoundingModeRTZFloat64:u32 "
        "maxUpdateAfterBindDescriptorsInAllPools:u32 "
        "shaderUniformBufferArrayNonUniformIndexingNative:u32 "
        "shaderSampledImageArrayNonUniformIndexingNative:u32 "
        "shaderStorageBufferArrayNonUniformIndexingNative:u32 "
        "shaderStorageImageArrayNonUniformIndexingNative:u32 "
        "shaderInputAttachmentArrayNonUniformIndexingNative:u32 "
        "robustBufferAccessUpdateAfterBind:u32 quadDivergentImplicitLod:u32 "
        "maxPerStageDescriptorUpdateAfterBindSamplers:u32 "
        "maxPerStageDescriptorUpdateAfterBindUniformBuffers:u32 "
        "maxPerStageDescriptorUpdateAfterBindStorageBuffers:u32 "
        "maxPerStageDescriptorUpdateAfterBindSampledImages:u32 "
        "maxPerStageDescriptorUpdateAfterBindStorageImages:u32 "
        "maxPerStageDescriptorUpdateAfterBindInputAttachments:u32 "
        "maxPerStageUpdateAfterBindResources:u32 maxDescriptorSetUpdateAfterBindSamplers:u32 "
        "maxDescriptorSetUpdateAfterBindUniformBuffers:u32 "
        "maxDescriptorSetUpdateAfterBindUniformBuffersDynamic:u32 "
        "maxDescriptorSetUpdateAfterBindStorageBuffers:u32 "
        "maxDescriptorSetUpdateAfterBindStorageBuffersDynamic:u32 "
        "maxDescriptorSetUpdateAfterBindSampledImages:u32 "
        "maxDescriptorSetUpdateAfterBindStorageImages:u32 "
        "maxDescriptorSetUpdateAfterBindInputAttachments:u32 supportedDepthResolveModes:u32 "
        "supportedStencilResolveModes:u32 independentResolveNone:u32 independentResolve:u32 "
        "filterMinmaxSingleComponentFormats:u32 filterMinmaxImageComponentMapping:u32 "
        "maxTimelineSemaphoreValueDifference:u64 framebufferIntegerColorSampleCounts:u32",
    ),
    "VkPhysicalDeviceWorkgroupMemoryExplicitLayoutFeaturesKHR": (
        1000336000,
        "sType:i32 pNext:pointer workgroupMemoryExplicitLayout:u32 "
        "workgroupMemoryExplicitLayoutScalarBlockLayout:u32 "
        "workgroupMemoryExplicitLayout8BitAccess:u32 workgroupMemoryExplicitLayout16BitAccess:u32",
    ),
    "VkPipelineLayoutCreateInfo": (
        30,
        "sType:i32 pNext:pointer flags:u32 setLayoutCount:u32 pSetLayouts:pointer "
        "pushConstantRangeCount:u32 pPushConstantRanges:pointer",
    ),
    "VkPipelineShaderStageCreateInfo": (
        18,
        "sType:i32 pNext:pointer flags:u32 stage:i32 module:u64 pName:pointer "
        "pSpecializationInfo:pointer",
    ),
    "VkPipelineShaderStageRequiredSubgroupSizeCreateInfo": (
        1000225001,
        "sType:i32 pNext:pointer requiredSubgroupSize:u32",
    ),
    "VkPushConstantRange": (
        None,
        "stageFlags:u32 offset:u32 size:u32",
    ),
    "VkQueryPoolCreateInfo": (
        11,
        "sType:i32 pNext:pointer flags:u32 queryType:i32 queryCount:u32 pipelineStatistics:u32",
    ),
    "VkQueueFamilyProperties": (
        None,
        "queueFlags:u32 queueCount:u32 timestampValidBits:u32 "
        "minImageTransferGranularity:VkExtent3D",
    ),
    "VkSemaphoreCreateInfo": (
        9,
        "sType:i32 pNext:pointer flags:u32",
    ),
    "VkSemaphoreTypeCreateInfo": (
        1000207002,
        "sType:i32 pNext:pointer semaphoreType:i32 initialValue:u64",
    ),
    "VkSemaphoreWaitInfo": (
        1000207004,
        "sType:i32 pNext:pointer flags:u32 semaphoreCount:u32 pSemaphores:pointer pValues:pointer",
    ),
    "VkShaderModuleCreateInfo": (
        16,
        "sType:i32 pNext:pointer flags:u32 codeSize:size pCode:pointer",
    ),
    "VkSubmitInfo": (
        4,
        "sType:i32 pNext:pointer waitSemaphoreCount:u32 pWaitSemaphores:pointer "
        "pWaitDstStageMask:pointer commandBufferCount:u32 pCommandBuffers:pointer "
        "signalSemaphoreCount:u32 pSignalSemaphores:pointer",
    ),
    "VkTimelineSemaphoreSubmitInfo": (
        1000207003,
        "sType:i32 pNext:pointer waitSemaphoreValueCount:u32 pWaitSemaphoreValues:pointer "
        "signalSemaphoreValueCount:u32 pSignalSemaphoreValues:pointer",
    ),
    "VkWriteDescriptorSet": (
        35,
        "sType:i32 pNext:pointer dstSet:u64 dstBinding:u32 dstArrayElement:u32 "
        "descriptorCount:u32 descriptorType:i32 pImageInfo:pointer pBufferInfo:pointer "
        "pTexelBufferView:pointer",
    ),
    "VkPhysicalDeviceFeatures": (
        None,
        "robustBufferAccess:u32 fullDrawIndexUint32:u32 imageCubeArray:u32 independentBlend:u32 "
        "geometryShader:u32 tessellationShader:u32 sampleRateShading:u32 dualSrcBlend:u32 "
        "logicOp:u32 multiDrawIndirect:u32 drawIndirectFirstInstance:u32 depthClamp:u32 "
        "depthBiasClamp:u32 fillModeNonSolid:u32 depthBounds:u32 wideLines:u32 largePoints:u32 "
        "alphaToOne:u32 multiViewport:u32 samplerAnisotropy:u32 textureCompressionETC2:u32 "
        "textureCompressionASTC_LDR:u32 textureCompressionBC:u32 occlusionQueryPrecise:u32 "
        "pipelineStatisticsQuery:u32 vertexPipelineStoresAndAtomics:u32 "
        "fragmentStoresAndAtomics:u32 shaderTessellationAndGeometryPointSize:u32 "
        "shaderImageGatherExtended:u32 shaderStorageImageExtendedFormats:u32 "
        "shaderStorageImageMultisample:u32 shaderStorageImageReadWithoutFormat:u32 "
        "shaderStorageImageWriteWithoutFormat:u32 shaderUniformBufferArrayDynamicIndexing:u32 "
        "shaderSampledImageArrayDynamicIndexing:u32 shaderStorageBufferArrayDynamicIndexing:u32 "
        "shaderStorageImageArrayDynamicIndexing:u32 shaderClipDistance:u32 shaderCullDistance:u32 "
        "shaderFloat64:u32 shaderInt64:u32 shaderInt16:u32 shaderResourceResidency:u32 "
        "shaderResourceMinLod:u32 sparseBinding:u32 sparseResidencyBuffer:u32 "
        "sparseResidencyImage2D:u32 sparseResidencyImage3D:u32 sparseResidency2Samples:u32 "
        "sparseResidency4Samples:u32 sparseResidency8Samples:u32 sparseResidency16Samples:u32 "
        "sparseResidencyAliased:u32 variableMultisampleRate:u32 inheritedQueries:u32",
    ),
    "VkMemoryType": (
        None,
        "propertyFlags:u32 heapIndex:u32",
    ),
    "VkMemoryHeap": (
        None,
        "size:u64 flags:u32",
    ),
    "VkPhysicalDeviceLimits": (
        None,
        "maxImageDimension1D:u32 maxImageDimension2D:u32 maxImageDimension3D:u32 "
        "maxImageDimensionCube:u32 maxImageArrayLayers:u32 maxTexelBufferElements:u32 "
        "maxUniformBufferRange:u32 maxStorageBufferRange:u32 maxPushConstantsSize:u32 "
        "maxMemoryAllocationCount:u32 maxSamplerAllocationCount:u32 bufferImageGranularity:u64 "
        "sparseAddressSpaceSize:u64 maxBoundDescriptorSets:u32 maxPerStageDescriptorSamplers:u32 "
        "maxPerStageDescriptorUniformBuffers:u32 maxPerStageDescriptorStorageBuffers:u32 "
        "maxPerStageDescriptorSampledImages:u32 maxPerStageDescriptorStorageImages:u32 "
        "maxPerStageDescriptorInputAttachments:u32 maxPerStageResources:u32 "
        "maxDescriptorSetSamplers:u32 maxDescriptorSetUniformBuffers:u32 "
        "maxDescriptorSetUniformBuffersDynamic:u32 maxDescriptorSetStorageBuffers:u32 "
        "maxDescriptorSetStorageBuffersDynamic:u32 maxDescriptorSetSampledImages:u32 "
        "maxDescriptorSetStorageImages:u32 maxDescriptorSetInputAttachments:u32 "
        "maxVertexInputAttributes:u32 maxVertexInputBindings:u32 "
        "maxVertexInputAttributeOffset:u32 maxVertexInputBindingStride:u32 "
        "maxVertexOutputComponents:u32 maxTessellationGenerationLevel:u32 "
        "maxTessellationPatchSize:u32 maxTessellationControlPerVertexInputComponents:u32 "
        "maxTessellationControlPerVertexOutputComponents:u32 "
        "maxTessellationControlPerPatchOutputComponents:u32 "
        "maxTessellationControlTotalOutputComponents:u32 "
        "maxTessellationEvaluationInputComponents:u32 "
        "maxTessellationEvaluationOutputComponents:u32 maxGeometryShaderInvocations:u32 "
        "maxGeometryInputComponents:u32 maxGeometryOutputComponents:u32 "
        "maxGeometryOutputVertices:u32 maxGeometryTotalOutputComponents:u32 "
        "maxFragmentInputComponents:u32 maxFragmentOutputAttachments:u32 "
        "maxFragmentDualSrcAttachments:u32 maxFragmentCombinedOutputResources:u32 "
        "maxComputeSharedMemorySize:u32 maxComputeWorkGroupCount:u32*3 "
        "maxComputeWorkGroupInvocations:u32 maxComputeWorkGroupSize:u32*3 "
        "subPixelPrecisionBits:u32 subTexelPrecisionBits:u32 mipmapPrecisionBits:u32 "
        "maxDrawIndexedIndexValue:u32 maxDrawIndirectCount:u32 maxSamplerLodBias:f32 "
        "maxSamplerAnisotropy:f32 maxViewports:u32 maxViewportDimensions:u32*2 "
        "viewportBoundsRange:f32*2 viewportSubPixelBits:u32 minMemoryMapAlignment:size "
        "minTexelBufferOffsetAlignment:u64 minUniformBufferOffsetAlignment:u64 "
        "minStorageBufferOffsetAlignment:u64 minTexelOffset:i32 maxTexelOffset:u32 "
        "minTexelGatherOffset:i32 maxTexelGatherOffset:u32 minInterpolationOffset:f32 "
        "maxInterpolationOffset:f32 subPixelInterpolationOffsetBits:u32 maxFramebufferWidth:u32 "
        "maxFramebufferHeight:u32 maxFramebufferLayers:u32 framebufferColorSampleCounts:u32 "
        "framebufferDepthSampleCounts:u32 framebufferStencilSampleCounts:u32 "
        "framebufferNoAttachmentsSampleCounts:u32 maxColorAttachments:u32 "
        "sampledImageColorSampleCounts:u32 sampledImageIntegerSampleCounts:u32 "
        "sampledImageDepthSampleCounts:u32 sampledImageStencilSampleCounts:u32 "
        "storageImageSampleCounts:u32 maxSampleMaskWords:u32 timestampComputeAndGraphics:u32 "
        "timestampPeriod:f32 maxClipDistances:u32 maxCullDistances:u32 "
        "maxCombinedClipAndCullDistances:u32 discreteQueuePriorities:u32 pointSizeRange:f32*2 "
        "lineWidthRange:f32*2 pointSizeGranularity:f32 lineWidthGranularity:f32 strictLines:u32 "
        "standardSampleLocations:u32 optimalBufferCopyOffsetAlignment:u64 "
        "optimalBufferCopyRowPitchAlignment:u64 nonCoherentAtomSize:u64",
    ),
    "VkPhysicalDeviceSparseProperties": (
        None,
        "residencyStandard2DBlockShape:u32 residencyStandard2DMultisampleBlockShape:u32 "
        "residencyStandard3DBlockShape:u32 residencyAlignedMipSize:u32 "
        "residencyNonResidentStrict:u32",
    ),
    "VkConformanceVersion": (
        None,
        "major:u8 minor:u8 subminor:u8 patch:u8",
    ),
    "VkExtent3D": (
        None,
        "width:u32 height:u32 depth:u32",
    ),
}

# The result's type, then those of the parameters.
COMMANDS = {
    "vkAllocateCommandBuffers": "i32 pointer pointer pointer",
    "vkAllocateDescriptorSets": "i32 pointer pointer pointer",
    "vkAllocateMemory": "i32 pointer pointer pointer pointer",
    "vkBeginCommandBuffer": "i32 pointer pointer",
    "vkBindBufferMemory": "i32 pointer u64 u64 u64",
    "vkCmdBindDescriptorSets": "void pointer i32 u64 u32 u32 pointer u32 pointer",
    "vkCmdBindPipeline": "void pointer i32 u64",
    "vkCmdCopyBuffer": "void pointer u64 u64 u32 pointer",
    "vkCmdDispatch": "void pointer u32 u32 u32",
    "vkCmdFillBuffer": "void pointer u64 u64 u64 u32",
    "vkCmdPipelineBarrier": "void pointer u32 u32 u32 u32 pointer u32 pointer u32 pointer",
    "vkCmdPushConstants": "void pointer u64 u32 u32 u32 pointer",
    "vkCmdResetQueryPool": "void pointer u64 u32 u32",
    "vkCmdUpdateBuffer": "void pointer u64 u64 u64 pointer",
    "vkCmdWriteTimestamp": "void pointer i32 u64 u32",
    "vkCreateBuffer": "i32 pointer pointer pointer pointer",
    "vkCreateCommandPool": "i32 pointer pointer pointer pointer",
    "vkCreateComputePipelines": "i32 pointer u64 u32 pointer pointer pointer",
    "vkCreateDescriptorPool": "i32 pointer pointer pointer pointer",
    "vkCreateDescriptorSetLayout": "i32 pointer pointer pointer pointer",
    "vkCreateDevice": "i32 pointer pointer pointer pointer",
    "vkCreateInstance": "i32 pointer pointer pointer",
    "vkCreatePipelineLayout": "i32 pointer pointer pointer pointer",
    "vkCreateQueryPool": "i32 pointer pointer pointer pointer",
    "vkCreateSemaphore": "i32 pointer pointer pointer pointer",
    "vkCreateShaderModule": "i32 pointer pointer pointer pointer",
    "vkDestroyBuffer": "void pointer u64 pointer",
    "vkDestroyDescriptorPool": "void pointer u64 pointer",
    "vkDestroyDescriptorSetLayout": "void pointer u64 pointer",
    "vkDestroyPipeline": "void pointer u64 pointer",
    "vkDestroyPipelineLayout": "void pointer u64 pointer",
    "vkDestroyShaderModule": "void pointer u64 pointer",
    "vkEndCommandBuffer": "i32 pointer",
    "vkEnumerateDeviceExtensionProperties": "i32 pointer pointer pointer pointer",
    "vkEnumeratePhysicalDevices": "i32 pointer pointer pointer",
    "vkFreeMemory": "void pointer u64 pointer",
    "vkGetBufferDeviceAddress": "u64 pointer pointer",
    "vkGetBufferMemoryRequirements": "void pointer u64 pointer",
    "vkGetDeviceProcAddr": "pointer pointer pointer",
    "vkGetDeviceQueue": "void pointer u32 u32 pointer",
    "vkGetInstanceProcAddr": "pointer pointer pointer",
    "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR": "i32 pointer pointer pointer",
    "vkGetPhysicalDeviceFeatures2": "void pointer pointer",
    "vkGetPhysicalDeviceMemoryProperties": "void pointer pointer",
    "vkGetPhysicalDeviceProperties": "void pointer pointer",
    "vkGetPhysicalDeviceProperties2": "void pointer pointer",
    "vkGetPhysicalDeviceQueueFamilyProperties": "void pointer pointer pointer",
    "vkGetQueryPoolResults": "i32 pointer u64 u32 u32 size pointer u64 u32",
    "vkGetSemaphoreCounterValue": "i32 pointer u64 pointer",
    "vkMapMemory": "i32 pointer u64 u64 u64 u32 pointer",
    "vkQueueSubmit": "i32 pointer u32 pointer u64",
    "vkResetCommandBuffer": "i32 pointer u32",
    "vkUpdateDescriptorSets": "void pointer u32 pointer u32 pointer",
    "vkWaitSemaphores": "i32 pointer pointer u64",
}
